"""The look of figures and tables, and one notebook run and rendered."""
