"""One module for each contender. Its `measure(images)` yields (work, settings, value).

A value is images per second, seconds for `latency`, and for `pixels` the decoded `images.files`
as they are stored, not upright. The best value for each work counts.
"""
