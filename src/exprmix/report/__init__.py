"""The output files of the commands: tables, figures and a self-contained HTML report."""
