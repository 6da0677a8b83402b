"""Running a chat template, and finding the answers in what it writes.

This is all that the template's own process imports, so it takes nothing heavy. `tokenize/template.py` starts that.
"""
