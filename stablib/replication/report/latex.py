"""The claims as a LaTeX table that pdfLaTeX can read."""

import math
import re

import pandas as pd
from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

# The library escapes text and knows Greek. These are the symbols of our claims that it lacks.
OURS = {"₁₀": r"$_{10}$", "Ẽ": r"\~{E}", "‖": r"$\|$"}
HEAD = r"""% Needs \usepackage{booktabs,longtable}.
\begingroup\footnotesize
\begin{longtable}{p{.4\linewidth}p{.15\linewidth}p{.2\linewidth}l}
\toprule
Claim, effect and runs & In the paper & Ours [interval] & Verdict \\ \midrule \endhead
"""
FOOT = "\\bottomrule\n\\end{longtable}\n\\endgroup\n"


def claims_table(claims: pd.DataFrame) -> str:
    rows = []
    for row in claims.sort_values("role", ascending=False, kind="stable").itertuples():
        ours = "undefined" if math.isnan(row.ours) else f"{row.ours:.3g}"
        if not math.isnan(row.low):
            ours += f" [{row.low:.3g}, {row.high:.3g}], {100 * row.level:.4g}%"
        claim = f"{row.paper}, {row.role}: {row.claim}. Effect: {row.effect}. {row.scale}."
        cells = claim, row.paper_value, row.reason or ours.replace("-", "−"), row.verdict
        rows.append(" & ".join(rf"\raggedright {escaped(c)}" for c in cells) + r" \tabularnewline")
    return HEAD + "\n\\addlinespace\n".join(rows) + "\n" + FOOT


def escaped(text: str) -> str:
    rules = [(re.compile(symbol), code.replace("\\", r"\\")) for symbol, code in OURS.items()]
    own = UnicodeToLatexConversionRule(RULE_REGEX, rules)
    encoder = UnicodeToLatexEncoder(
        conversion_rules=[own, "defaults"], unknown_char_policy="unihex"
    )
    return encoder.unicode_to_latex(" ".join(text.split()))
