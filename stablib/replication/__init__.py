"""The two papers, run and judged. It imports the library, and never the tools."""
