"""MicroVMs and full VMs. Start at `driver.py`, and then read `guest.py`.

Each runs in a **cell**: a container whose one command is the monitor. So a machine is confined,
limited, given its network, found again and removed as any container is.
"""
