"""What the plugin does differently on each kind of device."""
