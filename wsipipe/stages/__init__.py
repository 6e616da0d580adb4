"""One module a command. The only code that joins the other packages."""
