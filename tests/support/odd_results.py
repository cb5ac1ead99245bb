"""A results folder with every verdict, and with a plugin whose text would be markup or a formula."""

from made_up_records import record, row

import bench

ODD = "odd:note=<script>window.ran=1</script>=cmd()|%_&[a](b)"
SUMMARY = "=cmd() <img src=x onerror=window.ran=1> </script><script>window.ran=1</script> | %_& \x1b[31m"


def stored_in(folder, *more):
    store = bench.Store(folder)
    rows = [
        row("none", "untrained", 1, secured=0),
        row("fully-secured", "ft-tuned", 0.02, secured=1),
        row("strong", "ft-tuned", 0.2, secured=0.6),
        row("thin", "sem-tuned", 0.9, secured=0.03, half_at=2e12),
        row(ODD, "sem", 0.6, summary=SUMMARY),
        [
            record("unfinished", "sem", 0.1),
            record("unfinished", "ft-all", status="failed"),
        ],
        [record("thin", ODD, secured=0.03)],
    ]
    for found in (found for records in [*rows, *more] for found in records):
        store.put(found)
    return store.folder
