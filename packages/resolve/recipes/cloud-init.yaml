# The guest runtime does the work, so the package holds no files.
name: cloud-init
title: Set-up from a NoCloud disk
historic: [osv.cloud-init]
features: [cloud-init]
