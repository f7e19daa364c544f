"""The four workloads. Every request gets a state that no earlier one had, from its first word on."""

import random
from collections.abc import Callable
from typing import Any

TEXT = """
I ordered a standing desk on the third of the month and the box arrived with one corner crushed. The left leg is bent
and two of the bolts are missing. I called on Tuesday and waited for forty minutes before the line dropped. My card
was charged twice, once at checkout and again when the parcel shipped. Your website still shows the order as
processing. The courier left it in the rain although I asked for it to go to a neighbour. I have been a customer for
six years and this has never happened before. Please send a replacement or return the money by Friday, because we move
office next week. The app logs me out whenever I open the returns page. An agent promised a label by email and nothing
came, not even in the junk folder. The invoice has our old address and the wrong tax number on it. Apart from that the
top is lovely and the colour matches the photograph. If this cannot be settled soon I will ask my bank to reverse the
payment. A colleague bought the same model in spring and hers works well. The motor hums but the frame does not rise.
I attached three pictures to my last message. Could somebody tell me whether the warranty covers damage in transit?
"""
TOPICS = """
a refund, a late parcel, a broken item, a double charge, a password, an invoice, a warranty, a courier, a discount,
an address, a phone call, a replacement, a missing part, a deadline, a bank, a photograph, a subscription, a gift,
a complaint, a colleague, a return label, the website, the app, a tax number
"""
QUESTIONS: dict[str, Any] = {
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this?",
        "criteria": {"billing": "charges and refunds", "shipping": "delivery", "technical": "faults", "sales": None},
    },
    "angry": {"type": "noul", "instructions": "Is the customer angry?"},
    "urgency": {
        "type": "score",
        "instructions": "How urgent is this?",
        "criteria": ["can wait", "this week", "today", "right now"],
    },
    "wants": {
        "type": "choice",
        "instructions": "What does the customer want most?",
        "criteria": {"refund": None, "replacement": None, "information": None, "apology": None},
    },
    "leaving": {"type": "noul", "instructions": "Does the customer threaten to leave or to dispute the payment?"},
    "tone": {"type": "score", "instructions": "Rate the politeness.", "criteria": ["rude", "neutral", "polite"]},
}
WIDE = {
    f"q{n}": {"type": "noul", "instructions": f"Does the message mention {topic.strip()}?"}
    for n, topic in enumerate(TOPICS.split(","))
}

# The state's length in tokens, and the questions.
WORKLOADS: dict[str, tuple[int, dict[str, Any]]] = {
    "single": (125, dict(list(QUESTIONS.items())[:1])),
    "multi": (330, QUESTIONS),
    "wide": (20, WIDE),
    "long": (2200, dict(list(QUESTIONS.items())[:5])),
}


def make_request(workload: str, text: str, count_tokens: Callable[[str], int], rng: random.Random) -> dict[str, Any]:
    tokens, questions = WORKLOADS[workload]
    words = text.split()
    state = "".join(rng.choices("bcdfghjklmnpqrstvwxz", k=4))
    while count_tokens(state) < tokens:
        start = rng.randrange(len(words))
        state += " " + " ".join(words[start : start + max(1, min(20, (tokens - count_tokens(state)) // 2))])
    return {"state": state, "questions": questions}
