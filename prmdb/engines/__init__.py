"""Inference engines, which compute posteriors and draw samples from factors."""
