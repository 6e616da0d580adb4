"""What the commands share. It joins the workspace to the packages below it."""
