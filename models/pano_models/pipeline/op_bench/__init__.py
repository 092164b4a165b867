"""`pano bench --op`: one op at a user's shapes, beside what they would otherwise run."""
