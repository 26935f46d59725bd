"""From a Graph to programs: prepared once, and bound for each shape."""
