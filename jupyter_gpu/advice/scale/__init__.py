"""How memory and speed change with the batch size. Importing a module here loads torch."""
