"""The host's side of the protocol: connecting ranks, and launching each call in its order."""
