"""Random changes to images: steps are drawn on the host into ops, which one kernel carries out."""
