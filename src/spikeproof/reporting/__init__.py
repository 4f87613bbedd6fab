"""Reports, made from stored records and nothing else. No model is loaded, and PyTorch is never imported.

A report is made in two steps, so that each finding is worded once and reaches every format:

1. `audits/`, `stress/`, `diagnosis/` and `study.py` turn one kind of record into a `Document`. Its parts
   (tables, plots, pictures and notices) are defined in `document/`, and hold plain text.
2. `formats/` writes a document as HTML, Markdown, LaTeX or CSV, and a figure as PDF or SVG.
   Only that step escapes text.
"""
