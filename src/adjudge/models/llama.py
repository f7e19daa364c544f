"""Llama, and the two Qwen generations that differ from it in a detail each. Defaults are those of transformers."""

from pydantic import PositiveInt

from adjudge.models.config import Config


class Llama(Config):
    max_position_embeddings: PositiveInt = 2048
    mlp_bias: bool = False
    sliding_window: None = None

    def biased(self, projection: str) -> bool:
        return self.mlp_bias if projection.startswith("mlp.") else self.attention_bias


class Qwen2(Config):
    def biased(self, projection: str) -> bool:
        return projection in self.mixer_inputs(0)


class Qwen3(Config):
    query_key_norms = True

    head_dim: PositiveInt = 128
