"""A report as one HTML page, without scripts. Every piece of the user's text goes through `escape`."""

from collections.abc import Mapping, Sequence
from html import escape

from fusile._diagnostics.steps import Alike, Kernel, Step, gather_alike

_MOST_BARS = 15

_STYLE = """
:root { color-scheme: light dark; --kernel: #2f7ed8; --aten: #d9822b; --faint: #8884; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; }
h1 { margin: 0; } h2 { font-size: 1.05rem; margin: 1.6rem 0 .4rem; } p { margin: .2rem 0; }
a { color: inherit; text-decoration: none; } a:hover { text-decoration: underline; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 0 2rem; }
.pair > * { min-width: 0; }
.bar { display: grid; grid-template-columns: 45% 1fr 8.5rem; gap: .5rem; align-items: center; }
.bar > :first-child { overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
.bar > :last-child { text-align: right; font-variant-numeric: tabular-nums; }
.track { background: var(--faint); height: .75rem; } .track > div { height: 100%; background: currentColor; }
.kernel { color: var(--kernel); } .aten { color: var(--aten); } .note { opacity: .7; }
.graph { overflow: auto; max-height: 34rem; } svg text { fill: CanvasText; } svg circle { fill: currentColor; }
svg path { fill: none; stroke: #888a; }
details { border-top: 1px solid var(--faint); padding: .3rem 0; } summary { cursor: pointer; }
pre { font-size: 12px; margin: .3rem 0; padding: .5rem; background: #8881; max-height: 24rem; overflow: auto; }
"""


def render_page(
    coverage: str,
    breaks: Sequence[str],
    steps: Sequence[Step],
    refusals: Sequence[str],
    totals: str,
    copy_rates: Mapping[str, float],
) -> str:
    gathered = gather_alike(steps)
    refused = "".join(f"<li>{escape(refusal)}</li>" for refusal in refusals)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Fusile report</title><style>{_STYLE}</style>
<h1>Fusile report</h1>
<p>{escape(coverage)}.</p>
{"".join(f"<pre>{escape(each)}</pre>" for each in breaks)}
<p>{escape(totals)}. <span class="kernel">● generated</span> <span class="aten">● left to PyTorch</span></p>
<div class="pair">{_charts(gathered, copy_rates)}</div>
<h2>The graph, by kernel</h2>
<p class="note">In running order. An arc is a tensor that one step writes and another reads.
Equal steps are drawn once.</p>
<div class="graph">{_graph(gathered)}</div>
<h2>Source and generated code</h2>
{"".join(_details(number, alike) for number, alike in enumerate(gathered))}
<h2>Not fused</h2>
{f"<ul>{refused}</ul>" if refused else "<p>No fusion was refused.</p>"}
</html>
"""


def _colour(alike: Alike) -> str:
    return "kernel" if isinstance(alike.step, Kernel) else "aten"


def _label(alike: Alike) -> str:
    return escape((f"{alike.count} \N{MULTIPLICATION SIGN} " if alike.count > 1 else "") + alike.step.title)


def _bar(number: int, alike: Alike, share: float, figure: str) -> str:
    track = f'<div class="track {_colour(alike)}"><div style="width:{min(share, 1):.1%}"></div></div>'
    link = f'<a href="#step{number}" title="{_label(alike)}">{_label(alike)}</a>'
    return f'<div class="bar">{link}{track}<span>{figure}</span></div>'


def _charts(gathered: Sequence[Alike], copy_rates: Mapping[str, float]) -> str:
    if not copy_rates:
        most = max((alike.bytes for alike in gathered), default=0) or 1
        heaviest = sorted(enumerate(gathered), key=lambda pair: -pair[1].bytes)[:_MOST_BARS]
        bars = "".join(
            _bar(number, alike, alike.bytes / most, f"{alike.bytes / 1e6:.2f} MB") for number, alike in heaviest
        )
        return f'<div><h2>Where the bytes go</h2><p class="note">For times, pass measure=True.</p>{bars}</div>'

    total = sum(alike.seconds for alike in gathered) or 1
    slowest = sorted(enumerate(gathered), key=lambda pair: -pair[1].seconds)
    times = [
        _bar(number, alike, alike.seconds / total, f"{alike.seconds * 1e3:.3f} ms, {alike.seconds / total:.0%}")
        for number, alike in slowest[:_MOST_BARS]
    ]
    shares = [_bar(number, alike, share, f"{share:.0%}") for number, alike in slowest if (share := alike.bandwidth)]
    rates = ", ".join(f"{rate / 1e9:.0f} GB/s on {escape(device)}" for device, rate in copy_rates.items())
    return f"""<div><h2>Where the time goes</h2><p class="note">{total * 1e3:.3f} ms in all steps.</p>
{"".join(times)}</div>
<div><h2>Share of the copy bandwidth</h2><p class="note">{rates}. Data in a cache can pass 100%.</p>
{"".join(shares[:_MOST_BARS])}</div>"""


def _graph(gathered: Sequence[Alike]) -> str:
    pitch, left = 22, 150
    arcs, rows = [], []
    for number, alike in enumerate(gathered):
        y = pitch * number + 14
        for other in sorted(alike.follows - {number}):
            start, bulge = pitch * other + 14, left - min(10 + 14 * abs(number - other), 190)
            arcs.append(f'<path d="M{left} {start}C{bulge} {start} {bulge} {y} {left} {y}"/>')
        places = " ".join(line.place for line in alike.step.lines[:2])
        rows.append(
            f'<a href="#step{number}"><circle class="{_colour(alike)}" cx="{left}" cy="{y}" r="5"/>'
            f'<text x="{left + 14}" y="{y + 5}">{_label(alike)} '
            f'<tspan opacity=".6">{alike.kind} {escape(places)}</tspan></text></a>'
        )
    height = pitch * len(gathered) + 8
    return f'<svg width="1200" height="{height}" role="img" aria-label="The graph">{"".join(arcs + rows)}</svg>'


def _details(number: int, alike: Alike) -> str:
    step = alike.step
    source = "\n".join(f"# {line.short_path}:{line.number}\n{line.text}" for line in step.lines) or "No line is known."
    if isinstance(step, Kernel):
        knobs = " ".join(f"{name}={value}" for name, value in step.knobs.items())
        note, code = f"{step.schedule} {knobs}. {step.remark}", f"<pre>{escape(step.source)}</pre>"
    else:
        note, code = f"Left to PyTorch: {step.reason}.", ""
    figures = [
        step.shapes,
        f"{step.bytes:,} bytes",
        alike.rate and f"{alike.rate} GFLOP/s",
        step.within and f"in {step.within}",
    ]
    # A link opens the details that its target lies in.
    return (
        f'<details><summary><span class="{_colour(alike)}">●</span> {_label(alike)}</summary>'
        f'<p id="step{number}" class="note">{escape(", ".join(filter(None, figures)))}. {escape(note)}</p>'
        f'<div class="pair"><pre>{escape(source)}</pre>{code}</div></details>\n'
    )
