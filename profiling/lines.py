"""A benchmark's row as a line of text. The GPU check uses this too, so it imports nothing."""


def kernel_line(row):
    notes = [f"{row[unit]:,.2f} {unit}" for unit in ("GB/s", "TFLOP/s") if unit in row]
    notes += [f"{row[f'of_{peak}']:.0%} of {peak}" for peak in ("copy", "gemm") if f"of_{peak}" in row]
    if theirs := row.get("torch"):
        notes.append(f"torch {_times(theirs)}, agrees to {theirs['difference']:.0e}")
    return f"{row['name'].partition('(')[0]:22}{_times(row):36}{', '.join(notes)}"


def update_line(row):
    low, median, high = row["time_ratio"]
    notes = [f"{row['tokens/s']:,.0f} tokens/s", f"time x{median:.3f} ({low:.3f} to {high:.3f})"]
    if row["peak_bytes"] is not None:
        notes.append(f"{row['peak_bytes'] / 2**20:,.0f} MiB")
    if row["difference"] is not None:
        notes.append(f"agrees to {row['difference']:.0e}")
    if modelled := row.get("modelled"):
        notes.append(
            f"modelled for the {modelled['card']}: {modelled['ms']:.3f} ms, {modelled['tokens/s']:,.0f} tokens/s"
        )
    return f"{row['name']:38}{_times(row):40}{', '.join(notes)}"


def _times(row):
    return f"{row['median_ms']:.3f} ms ({row['p10_ms']:.3f} to {row['p90_ms']:.3f})"
