"""Task time against project size, as an SVG."""

from collections.abc import Mapping

_LINES = {"cosmos": ("Cosmos, Kubernetes mode", "#b45309"), "ours": ("kubedbt", "#0f766e")}


def svg(medians: Mapping[str, float]) -> str:
    points = {
        contender: sorted(
            (int(name.split()[2]), value)
            for name, value in medians.items()
            if name.startswith(f"task {contender} ")
        )
        for contender in _LINES
    }
    sizes, seconds = zip(*(point for line in points.values() for point in line), strict=True)

    def at(models: int, time: float) -> tuple[int, int]:
        return round(60 + 500 * models / max(sizes)), round(250 - 200 * time / max(seconds))

    parts = [
        '<rect width="620" height="300" fill="white"/><path d="M40 30V250H590" fill="none" stroke="#999"/>',
        '<text x="315" y="18">Seconds for one task, by models in the project</text>',
        *(f'<text x="{at(size, 0)[0]}" y="270">{size:,}</text>' for size in sorted(set(sizes))),
    ]
    for contender, (label, colour) in _LINES.items():
        places = [at(*point) for point in points[contender]]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts.append(
            f'<g fill="{colour}"><polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        for (x, y), (_, time) in zip(places, points[contender], strict=True):
            parts.append(
                f'<circle cx="{x}" cy="{y}" r="3"/><text x="{x}" y="{y - 9}">{time:.1f}</text>'
            )
        parts += [
            f'<text x="{x}" y="{y + 20}" text-anchor="{"end" if x > 400 else "start"}">{label}</text>'
            for x, y in places[-1:]
        ]
        parts.append("</g>")
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 620 300" font-family="sans-serif" font-size="13" text-anchor="middle">'
    return "\n".join([head, *parts, "</svg>\n"])
