"""The grid of a matrix run, for the terminal, Markdown, a web page and a picture."""
