"""Pods as jobs: the admission webhook, and gitmd's door for the pods that it has admitted."""
