"""Draws compare.py's times as bytes a second, with Matplotlib."""

from pathlib import Path

from contest import Times, name_size


def draw(times: Times, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    sizes = list(next(iter(times.values())))
    lines = {name: values for name, values in times.items() if "ASSIST" not in name}
    if tuned := [lines.pop(name) for name in times if name.startswith("Open MPI")]:
        lines["Open MPI's best"] = {size: min(each[size] for each in tuned) for size in sizes}
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in lines.items():
        style = "--" if name == "bare loop" else "-"
        speeds = [size / us / 1000 for size, us in values.items()]
        axes.plot(sizes, speeds, style, marker="o", label=name, lw=3 if name == "gradbus" else 1.3)
    axes.set_xscale("log")
    axes.set_xticks(sizes, [name_size(size) for size in sizes])
    axes.minorticks_off()
    axes.set(title=title, ylabel="a rank's buffer over the time, GB/s", ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
