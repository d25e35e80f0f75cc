"""The claims as a LaTeX table that pdfLaTeX can read."""

import re

import pandas as pd
from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

# The library escapes text and knows Greek. These are the symbols of our claims that it lacks.
OURS = {"₁₀": r"$_{10}$", "Ẽ": r"\~{E}", "‖": r"$\|$"}
HEAD = r"""% Needs \usepackage{booktabs,longtable}.
% claims.csv defines each effect, and names its runs.
\begingroup\scriptsize\setlength{\tabcolsep}{3pt}
\begin{longtable}{@{}p{.52\linewidth}p{.28\linewidth}p{.16\linewidth}@{}}
\toprule
Claim (a star marks the primary ones) & Ours [interval] & Verdict \\ \midrule \endhead
"""
FOOT = "\\bottomrule\n\\end{longtable}\n\\endgroup\n"


def claims_table(claims: pd.DataFrame) -> str:
    rows = []
    for names, own in claims.groupby(["paper", "dataset", "architecture"], sort=False):
        title = escaped("Paper {}: {}, {}".format(*names))
        rows.append(rf"\addlinespace[2pt]\multicolumn{{3}}{{@{{}}l}}{{\textbf{{{title}}}}} \\")
        for row in own.itertuples():
            ours = "" if row.reason else row.stated or f"{row.ours:.3g}"
            cells = row.claim + "*" * (row.role == "primary"), ours, row.verdict
            texts = (rf"\raggedright {escaped(cell)}" for cell in cells)
            rows.append(" & ".join(texts) + r" \tabularnewline")
    return HEAD + "\n".join(rows) + "\n" + FOOT


def escaped(text: str) -> str:
    rules = [(re.compile(symbol), code.replace("\\", r"\\")) for symbol, code in OURS.items()]
    own = UnicodeToLatexConversionRule(RULE_REGEX, rules)
    encoder = UnicodeToLatexEncoder(
        conversion_rules=[own, "defaults"], unknown_char_policy="unihex"
    )
    return encoder.unicode_to_latex(" ".join(text.split()))
