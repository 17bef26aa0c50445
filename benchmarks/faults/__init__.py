"""Send records while everything breaks, then check that nothing was lost or repeated."""
