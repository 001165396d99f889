"""What needs no process group: the layout of flat parameters, and our view of torch and the OS."""
