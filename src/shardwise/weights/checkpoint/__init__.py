"""Load, save, restore and export. Files are one more layout, so the planner does the work."""
