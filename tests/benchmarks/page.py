"""Writes the tables of docs/performance.md, and draws its chart from them."""

import re

from ..programs import ROOT
from .report import line

PAGE = ROOT / "docs/performance.md"
# A bar's label, its row, and the case that it compares with.
BARS = [
    ("Stall of a background save", "Background save of 512 MiB, the loop's stall", "`dcp.async_save`"),
    ("Resume from one file", "`resume` from one file, GPT-2 with AdamW", "`torch.load`"),
    ("Download with a hash", "Download 512 MiB with MD5", "pooch, 1 MiB chunks"),
    ("Broadcast of ResNet-50", "Broadcast ResNet-50 (98 MiB)", "DDP's coalesced"),
    ("Blocking save, FSDP2", "Blocking save of FSDP2 on 2 ranks, GPT-2 with AdamW", "`dcp.save`"),
    ("Resume, FSDP2", "`resume` of FSDP2 on 2 ranks, GPT-2 with AdamW", "`dcp.load`"),
    ("Blocking save, one file", "Blocking save of 512 MiB", "safetensors and fsync"),
    ("The whole loop", "A step of the whole loop", "Fabric"),
    ("Resume from one file", "`resume` from one file, GPT-2 with AdamW", "safetensors"),
]


def _for_readers(row):
    """Without targets and quartiles, which are the command's output."""
    name, ours, *others, _, _ = (cell.strip() for cell in row.strip("|").split("|"))
    return line([name, ours, re.sub(r" \([0-9.e+-]+ to [0-9.e+-]+\)", "", "<br>".join(filter(None, others)))])


def replace_table(topic, rows):
    """Rewrite the rows of this topic that the page names. To publish another, add a row with its name."""
    measured = {row.split(" | ")[0]: _for_readers(row) for row in rows}
    text = PAGE.read_text()
    if table := re.search(rf"<!-- {topic} -->\n\n.*\n.*\n((?:\|.*\n)+)", text):
        new = "".join(f"{measured[row.split(' | ')[0]]}\n" for row in table[1].splitlines())
        PAGE.write_text(text[: table.start(1)] + new + text[table.end(1) :])


def _share_of_the_time(row_name, other):
    [row] = [row for row in PAGE.read_text().splitlines() if row.startswith(f"| {row_name} |")]
    match = re.search(rf"(?:\| |<br>){re.escape(other)}, [^:,]+: \*\*([0-9.]+)x (faster|the time)", row)
    return 1 / float(match[1]) if match[2] == "faster" else float(match[1])


def draw_chart():
    from matplotlib.figure import Figure

    bars = sorted((_share_of_the_time(row, other), f"{label}\nagainst {other}") for label, row, other in BARS)
    shares, labels = [share for share, _ in bars], [label.replace("`", "") for _, label in bars]
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(labels, shares, color=["#2a7ab0" if share <= 1 else "#c8742c" for share in shares])
    axes.bar_label(drawn, fmt="%.2fx", padding=4, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=1, zorder=0)
    axes.set_xlabel("dt's time over the other's (shorter is faster)")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)
