"""Read label files, and encode labels as class indices."""
