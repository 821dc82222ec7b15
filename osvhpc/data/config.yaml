# The site's settings. Put this at /etc/osvhpc/config.yaml on every node, owned by root.
# Every key may be left out.
format: 1

vm:  # defaults, which users may change
  vms_per_node: 1
  vcpu_pinning: auto

limits:  # MOST or LEAST..MOST for a number, and a list for any other key
  ram: 128M..64G
  vcpus: 32
  vms_per_node: 8
  distro: [osv, debian]

site:
  host_cores: 0
  host_ram: 2G
  user_images: false
  excluded_hosts: [login*]
  features_off: [vrdma]
  # These need the hooks.
  # bridge: br0
  # ramdisk_size: 8G
  # boot_in_prologue: true

cloud:
  image_pool: /opt/osvhpc/images
