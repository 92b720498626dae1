"""The server behind `diffloom serve`, and the client with which `diffloom generate` talks to one."""
