"""Write, identify, migrate and load run directories."""
