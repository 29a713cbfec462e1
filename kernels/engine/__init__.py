"""A whole regression in compiled code, for problems that are small or have one large factor."""
