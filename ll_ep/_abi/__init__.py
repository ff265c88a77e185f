"""What lies where: shapes, formats, and the offsets of heaps and results."""
