"""The protocols by name, and how a checkpoint's own is recognised."""

from adjudge.checkpoint import Checkpoint
from adjudge.errors import ModelError
from adjudge.protocols.apus import Apus
from adjudge.protocols.base import Protocol
from adjudge.protocols.chat import Chat
from adjudge.protocols.openjev import OpenJev
from adjudge.settings import Settings

PROTOCOLS: dict[str, type[Protocol]] = {protocol.name: protocol for protocol in (OpenJev, Apus, Chat)}

# Decision models with no protocol here. Asked as chat models, they would give answers that are not their own.
UNSUPPORTED = {"joint_head_config.json": "Clef", "h2o_lightning_shim.py": "H2O-Lightning"}

MARKERS = [*(protocol.marker for protocol in PROTOCOLS.values() if protocol.marker), *UNSUPPORTED]


def open_protocol(checkpoint: Checkpoint, settings: Settings) -> Protocol:
    """The protocol that the settings name, else the one that the checkpoint's files show, else `chat`."""
    if settings.protocol is not None:
        if settings.protocol not in PROTOCOLS:
            raise ModelError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {settings.protocol!r}")
        return PROTOCOLS[settings.protocol](checkpoint, settings)
    for marker, family in UNSUPPORTED.items():
        if checkpoint.has(marker):
            raise ModelError(f"{checkpoint.name} is a {family} model (it holds {marker}), which adjudge cannot ask")
    return next((p for p in PROTOCOLS.values() if p.recognises(checkpoint)), Chat)(checkpoint, settings)
