"""Read and write data files, as loggers, historians and people save them."""
