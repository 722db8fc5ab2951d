"""Worker VMs: a node inside a libvirt guest, whose kernel may crash at no cost to the host.

`start` and `stop` are the verbs. `keeper` holds one guest's processes on the host, `view` and
`sharing` decide what it sees of the host's files, and `guest` is its pid 1.
"""
