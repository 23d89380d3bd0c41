"""The sizes and times that trade speed against memory or patience. Tests lower them to reach a path with small inputs.

Read a value where it is used, as `tuning.save_batch`, and never at import. Sizes are in bytes and times in seconds.
"""

from lazyckpt._base.sizes import GIB, KIB, MIB


class Tuning:
    # Local files
    max_mappings = 16_384  # Linux allows a process 65,530, and malloc needs its share
    buffered_trial = 512 * MIB  # timed before direct I/O is tried; a shorter read is over too soon to gain much
    direct_trial = 64 * MIB  # kept short, since the next process has to read these bytes again
    sync_every = 64 * MIB  # early syncs took a quarter off a conversion on a disk with a large cache

    # Remote files
    first_retry_pause = 0.1  # each later pause is twice the last
    retry_timeout = 40.0  # without progress; after it, no third attempt is started
    stall_window = 15.0  # of waiting, over which a connection's rate is measured
    stall_rate = 16 * KIB  # a second; below it, another connection is worth a try
    min_stall_rate = 16  # a second; below it, a connection counts as dead
    max_skipped = 32 * MIB  # of a reply that starts before the range that was asked for
    presigned_retry_after = 30.0  # reads go through s3fs for this long after S3 has refused a presigned URL
    upload_part = 8 * MIB  # each connection holds one; 5 MiB is the least that S3 takes
    copied_part = 256 * MIB  # of a copy within S3

    # The disk cache. The first two are part of its layout.
    cache_zone = 256 * MIB  # the range of a file whose entries share a folder
    cache_block = 256 * KIB  # covered by one CRC
    cache_gap = MIB  # fewer cached bytes between two misses are fetched again, to save a request

    # Compressed files
    max_decompressed_in_memory = 64 * MIB  # smaller content is kept, and so decoded only once
    min_unpacked_allowance = GIB  # what any compressed file may unpack to without `max_file_bytes`
    decode_step = 8 * MIB  # decoded between checks for cancellation
    bookmark_spacing = 16 * MIB
    max_bookmarks = 256  # each takes about 40 KiB
    max_paused_decoders = 64  # each holds its codec's window
    patch_step = 512 * KIB  # patched by one delta after another, within the processor's cache; a multiple of 16

    # Opening and showing
    min_pickle_for_shortcut = 32 * KIB  # a shorter pickle is read in the time that the pattern takes to compile
    max_shown_repeats = 1_000_000  # items and characters that are printed more than once

    # Checks
    scan_batch = 16 * MIB  # read in one plan by `verify`, `diff` and `==`
    statistics_block = 1 << 21  # elements read at a time
    max_compared_nodes = 4_000_000  # `diff` enters a shared container under each path, which can be endless
    max_held_for_hashes = 64 * MIB  # bytes that arrived out of order, for all hashes together

    # Saving
    save_batch = 8 * MIB  # read in one plan
    save_read_ahead = 48 * MIB  # from a disk or memory
    save_read_ahead_per_connection = 7 * MIB  # from a server
    min_copied_run = 10 * MIB  # a shorter run may hold no whole part of an upload, and so is read and sent
    upload_workers = 8  # shards that are open at once in an object store
    max_transposed_in_memory = 32 * MIB  # a larger transposed tensor is rearranged in a temporary file
    transpose_slab = 12 * MIB  # read and rearranged at a time, by each worker
    commit_workers = 8  # files that are copied, renamed or removed at once
    lock_timeout = 60.0  # that a save waits for another
    lease_poll = 0.5
    lease_renewal = 5.0
    lease_expiry = 60.0

    # Process groups
    group_round = 64 * MIB  # read by a rank between two exchanges
    group_piece = 4 * MIB  # the unit in which a tensor is divided among ranks


tuning = Tuning()
