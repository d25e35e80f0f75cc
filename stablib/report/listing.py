"""`stablib runs`: what the store holds."""

import pandas as pd

from stablib.experiments.store import Store
from stablib.training.runs import run_from


def stored_runs(store: Store) -> str:
    rows = []
    for entry in store.entries():
        record = entry.record()
        rows.append(
            {
                "key": entry.key,
                "run": record.get("own")
                or (str(run_from(record["settings"])) if "settings" in record else "?"),
                "status": entry.status(),
                "epochs": len(record.get("history", [])) or "",
                "measurements": len(list(entry.folder.glob("measurements/*.json"))),
                "error": " ".join(record.get("error", "").split())[:80],
            }
        )
    if not rows:
        return f"The store in {store.folder} holds no runs."
    return pd.DataFrame(rows).sort_values("run").to_string(index=False)
