"""The experts' matrices: the forms that the GEMMs read, and how a module stores them."""
