"""The built-in requests about images, which are drawn here. Three sizes: each fixed grid's, and odd ones."""

from collections.abc import Callable

from adjudge.errors import needs_extra
from adjudge.gate.record import Case
from adjudge.gate.suite import HELD_OUT, TUNING
from adjudge.images.decoding import Original
from adjudge.schema import Choice, Noul, Question, Request, Score, Text

with needs_extra("images"):
    from PIL import Image, ImageDraw

SIZES = ((256, 256), (448, 448), (500, 210))
_SIDE = 400  # of the canvas, before it is stretched


def _shapes(pen: ImageDraw.ImageDraw) -> None:
    pen.ellipse((30, 40, 170, 180), "red")
    pen.rectangle((230, 60, 350, 180), "teal")
    pen.polygon(((120, 360), (200, 220), (280, 360)), "orange")


def _chart(pen: ImageDraw.ImageDraw) -> None:
    for number, (month, height) in enumerate((("Jan", 210), ("Feb", 260), ("Mar", 190), ("Apr", 255))):
        pen.rectangle((40 + 85 * number, 340 - height, 100 + 85 * number, 340), "steelblue")
        pen.text((45 + 85 * number, 350), month, "black", font_size=28)


def _sign(pen: ImageDraw.ImageDraw) -> None:
    pen.ellipse((40, 40, 360, 360), "white", "red", 36)
    pen.text((200, 200), "60", "black", anchor="mm", font_size=150)


def _form(pen: ImageDraw.ImageDraw) -> None:
    pen.text((30, 30), "Checkout", "black", font_size=40)
    pen.rectangle((30, 110, 370, 170), outline="gray", width=3)
    pen.text((45, 125), "Voucher (optional)", "gray", font_size=26)
    for left, colour, label in ((30, "gray", "Back"), (220, "green", "Pay")):
        pen.rounded_rectangle((left, 280, left + 150, 350), 12, colour)
        pen.text((left + 75, 315), label, "white", anchor="mm", font_size=32)


def _pick(instructions: str, *names: str) -> Choice:
    return Choice(instructions=instructions, criteria=dict.fromkeys(names))


# Each has a clear question and a doubtful one.
_SCENES: dict[str, tuple[str, Callable[[ImageDraw.ImageDraw], None], Text, list[Question]]] = {
    "shapes": (
        TUNING,
        _shapes,
        "A child's drawing.",
        [_pick("Which shape is red?", "circle", "square", "triangle"), _pick("The square is", "blue", "green")],
    ),
    "chart": (
        TUNING,
        _chart,
        {"chart": "monthly sales"},
        [_pick("Which month is lowest?", "Jan", "Feb", "Mar", "Apr"), Noul(instructions="Are sales growing?")],
    ),
    "sign": (
        HELD_OUT,
        _sign,
        "A driver passes this sign.",
        [
            Noul(instructions="Is 90 allowed?"),
            Score(instructions="How built-up is the area?", criteria=["little", "much"]),
        ],
    ),
    "form": (
        HELD_OUT,
        _form,
        {"task": "Buy the lamp as cheaply as possible", "history": ["opened the basket"]},
        [Noul(instructions="Is this a checkout page?"), _pick("What next?", "pay", "enter a voucher", "go back")],
    ),
}


def _drawn(scene: str, size: tuple[int, int]) -> str:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    _SCENES[scene][1](ImageDraw.Draw(image))
    return Original(image.resize(size, Image.Resampling.BOX)).data_url()


def image_cases(quick: bool, several: bool) -> list[Case]:
    """With `several`, one request has two images."""
    cases = []
    for number, (scene, (part, _, state, asked)) in enumerate(_SCENES.items()):
        questions = {f"q{n}": question for n, question in enumerate(asked, 1)}
        for width, height in SIZES[number : number + 1] if quick else SIZES:
            request = Request(state=state, questions=questions, images=[_drawn(scene, (width, height))])
            cases.append(Case(id=f"{scene}-{width}x{height}", part=part, request=request))
    if several:
        both = [_drawn("sign", SIZES[0]), _drawn("chart", SIZES[2])]
        question = _pick("Which image shows a number?", "first", "second")
        request = Request(state="Two images.", questions={"q1": question}, images=both)
        cases.append(Case(id="two-images", part=HELD_OUT, request=request))
    return cases
