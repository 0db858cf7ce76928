"""fxq's own file format, and the migrations of all that earlier releases stored."""
