"""HTML reports, tables, figures and W&B logging."""
