"""A second plug-in, which runs inside the servers. It puts all ranks on one GPU if they must share
it, and logs what they do, since good tokens alone do not show that a feature was used."""
