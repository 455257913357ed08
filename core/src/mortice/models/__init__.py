"""The one decoder, the families that describe models to it, and the reading of weights."""
