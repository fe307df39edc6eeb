"""Product pictures, as inline SVG."""

from .catalogue import COLOURS, Product
from .markup import Html, html

# Each is paths on a 100 by 100 canvas. A path's class, in style.css, fills or strokes it with the product's
# colour (main), a shade of that (dark, light), or a neutral (ink, cream).
_DRAWINGS = {
    "Hiking Boots": (
        ("main", "M20 26q13 5 27-3l3 17q6 12 22 15q13 3 13 15H18q-2-12 2-22z"),
        (
            "dark",
            "M19 24q14 4 28-3l1 6q-14 8-28 4zM18 70q-1-9 1-17q15 2 17 17zM68 54q17 2 17 16H64q-1-9 4-16",
        ),
        ("ink", "M16 69h71q1 9-6 9H46l-4-3h-6v3H19q-4 0-3-9"),
        ("cream line", "M42 35l7-2M44 42l7-3M49 49l5-5M55 54l4-5"),
    ),
    "Running Shoes": (
        ("main", "M14 38q4-2 7 2q9 9 19-5l4-1q13 16 33 21q11 3 11 12H13q-2-14 1-29"),
        ("dark", "M13 67q-2-10 0-21q13 5 16 21z"),
        ("cream", "M11 64q40 4 79 0q0 11-14 11H16q-7 0-5-11"),
        ("ink", "M12 73h74q-3 4-10 4H17q-4 0-5-4"),
        ("cream line", "M43 44l5-4M49 49l5-4M56 53l4-4"),
        ("light line", "M34 59h22M32 54h11"),
    ),
    "Rain Boots": (
        ("main", "M28 18h30l-2 34q1 8 14 11q10 3 10 12H29q-2-10 2-21z"),
        ("dark", "M27 15h32v8H27zM68 63q12 2 12 12H63q0-8 5-12"),
        ("ink", "M27 74h55v7H49l-4-3h-4v3H27z"),
        ("light line", "M35 30l2 22"),
    ),
    "Socks": (
        ("dark", "M52 17h21v36q1 8-6 13L50 79q-13 3-12-11l14-17z"),
        ("main", "M36 20h22v33q2 8-5 13L33 80c-11 6-20-7-11-15l14-13z"),
        ("cream", "M36 17h22v8H36zM36 31h22v3H36zM36 38h22v3H36zM33 80c-11 6-20-7-11-15l2-2q10 4 13 14z"),
        ("light", "M58 52q2 9-7 15q-7-12 7-15"),
    ),
    "Rain Jacket": (
        ("dark", "M35 29q-10 2-13 12l-8 32l10 3l10-26h32l10 26l10-3l-8-32q-3-10-13-12z"),
        ("main", "M33 30l5-2q-2-16 12-16t12 16l5 2l2 51H31z"),
        ("ink", "M50 18q9 0 7 10l-7 7l-7-7q-2-10 7-10"),
        ("cream line", "M50 36v44M41 59l-3 10M59 59l3 10"),
    ),
    "T-Shirt": (
        ("main", "M38 21h24l13 5l13 19l-12 7l-7-9v37H31V43l-7 9l-12-7l13-19z"),
        ("dark", "M38 21h24q-2 10-12 10t-12-10"),
        ("cream", "M38 56l9-14l5 8l4-5l7 11z"),
    ),
    "Beanie": (
        ("cream", "M41 23a9 9 0 1 1 18 0a9 9 0 1 1-18 0"),
        ("main", "M24 63q0-35 26-35t26 35z"),
        ("light line", "M50 34v23M42 36q-5 9-5 21M58 36q5 9 5 21"),
        ("dark", "M24 60h52q3 0 3 3v13q0 3-3 3H24q-3 0-3-3V63q0-3 3-3"),
        ("cream", "M60 65h10v9H60z"),
    ),
    "Tent": (
        ("ink line", "M38 28L7 77M68 30l26 46"),
        ("dark", "M38 27l30 3l21 44l-25 4z"),
        ("main", "M38 27l27 51H12z"),
        ("ink", "M38 44l11 34H27z"),
        ("light", "M38 44l11 34l7-9z"),
    ),
    "Backpack": (
        ("ink line", "M43 22q0-7 7-7t7 7"),
        ("dark", "M26 50h48q4 0 4 4v18q0 4-4 4H26q-4 0-4-4V54q0-4 4-4"),
        ("main", "M29 36q0-15 21-15t21 15v38q0 7-7 7H36q-7 0-7-7z"),
        ("dark", "M28 36q0-16 22-16t22 16v4q0 7-8 7H36q-8 0-8-7z"),
        ("light", "M36 58h28v13q0 4-4 4H40q-4 0-4-4z"),
        ("cream line", "M40 39v13M60 39v13M40 63h20"),
    ),
    "Lantern": (
        ("ink line", "M35 33q-3-21 15-21t15 21M34 36q-6 16 0 33M66 36q6 16 0 33"),
        ("cream", "M39 36h22q7 16 0 33H39q-7-17 0-33"),
        ("main", "M43 23h14l3 5q8 2 9 9H31q1-7 9-9zM33 68h34l4 11H29zM50 45q12 17 0 19q-12-2 0-19"),
        ("dark", "M28 76h44v5H28z"),
    ),
    "Mug": (
        ("dark line thick", "M66 44q15-2 15 11t-15 12"),
        ("main", "M24 36h44v35q0 9-9 9H33q-9 0-9-9z"),
        ("ink", "M24 33h44a2 2 0 0 1 0 5H24a2 2 0 0 1 0-5"),
        ("cream", "M33 65l9-15l6 9l4-5l7 11z"),
        ("light line", "M39 27q-4-4 0-7t0-6M52 27q-4-4 0-7t0-6"),
    ),
    "Kettle": (
        ("ink line thick", "M37 43q-4-24 17-24t17 24"),
        ("dark", "M31 68L13 43l7-3l16 14zM43 40q11-10 22 0z"),
        ("main", "M26 74q0-36 28-36t28 36q0 6-6 6H32q-6 0-6-6"),
        ("ink", "M50 32a4 4 0 1 1 8 0a4 4 0 1 1-8 0"),
        ("light line", "M34 67q1-13 9-19"),
    ),
    "Water Bottle": (
        ("ink line", "M45 18q0-8 5-8t5 8"),
        ("main", "M43 26h14q9 5 9 14v36q0 6-6 6H40q-6 0-6-6V40q0-9 9-14"),
        ("ink", "M42 17h16v10H42z"),
        ("dark", "M34 73h32v3q0 6-6 6H40q-6 0-6-6z"),
        ("cream", "M41 59l7-11l4 6l3-3l5 8z"),
    ),
    "Headphones": (
        ("dark line thick", "M24 56q-3-36 26-36t26 36"),
        ("main", "M30 50v28q-13 0-13-14t13-14M70 50v28q13 0 13-14t-13-14"),
        ("ink", "M29 51a5 5 0 0 1 10 0v26a5 5 0 0 1-10 0zM61 51a5 5 0 0 1 10 0v26a5 5 0 0 1-10 0z"),
    ),
    "Watch": (
        ("main", "M41 12h18l4 36l-4 35H41l-4-35z"),
        ("dark", "M28 48a22 22 0 1 1 44 0a22 22 0 1 1-44 0M71 44h5v8h-5z"),
        ("cream", "M33 48a17 17 0 1 1 34 0a17 17 0 1 1-34 0"),
        ("ink line", "M50 36v12l8 5"),
    ),
    "Camera": (
        ("ink", "M37 34l4-9h18l4 9zM23 28h9v6h-9z"),
        ("main", "M21 33h58q6 0 6 6v33q0 6-6 6H21q-6 0-6-6V39q0-6 6-6"),
        ("dark", "M15 46h70v22H15z"),
        ("cream", "M32 56a18 18 0 1 1 36 0a18 18 0 1 1-36 0M71 37h9v5h-9z"),
        ("ink", "M36 56a14 14 0 1 1 28 0a14 14 0 1 1-28 0"),
        ("light line", "M43 55q1-6 7-6"),
    ),
}


def picture(product: Product) -> Html:
    return html(
        '<svg class="picture" viewBox="0 0 100 100" style="--colour: {colour}" aria-hidden="true">'
        '<ellipse class="shadow" cx="50" cy="82" rx="33" ry="3"/>{paths}</svg>',
        colour=COLOURS[product.colour],
        paths=[html('<path class="{c}" d="{d}"/>', c=c, d=d) for c, d in _DRAWINGS[product.kind.name]],
    )
