"""Every difference between torch releases, behind one set of names."""
