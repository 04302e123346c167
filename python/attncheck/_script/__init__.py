"""For each finding, a script that shows it without attncheck."""
