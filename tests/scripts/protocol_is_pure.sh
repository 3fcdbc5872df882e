#!/bin/sh
# protocol_is_pure.sh OBJECT...: fails if they call anything that locks, waits, reads a clock, starts a
# thread or uses a descriptor.
set -eu

calls=$(nm --undefined-only --demangle "$@")
# If this is missing, the objects are not the protocol's.
echo "$calls" | grep -q decode_description
forbidden='pthread_|futex|syscall|clock|::now\(|sleep|::thread|Timer|ControlLoop|worker|Log::|mmap'
forbidden="$forbidden| U (socket|send|sendmsg|recv|read|write|poll|ioctl)$"
! echo "$calls" | grep -E "$forbidden"
