//! Programs that are right until the feature `mistakes` adds a statement to each. A test compiles
//! them with it, and expects exactly the errors that the comments name.

#![allow(missing_docs, unused)]

use kernel_verbs::*;

pub fn touch_a_posted_buffer(qp: &QueuePair<RC>, sent: Buffer, mut receiving: Buffer) {
    qp.post(Request::send(sent));
    #[cfg(feature = "mistakes")]
    let byte = sent[0]; // E0382
    qp.post_receive(0, receiving);
    #[cfg(feature = "mistakes")]
    receiving.fill(0); // E0382
}

pub fn post_a_borrowed_buffer(qp: &QueuePair<RC>, mut buffer: Buffer) {
    #[cfg(feature = "mistakes")]
    qp.post_receive(0, &mut buffer); // E0277
}

pub fn post_entries_that_own_nothing(qp: &QueuePair<RC>, entries: raw::Data<'_>) {
    #[cfg(feature = "mistakes")]
    let request = Request::send(entries); // E0277
}

pub fn change_a_shared_buffer(qp: &QueuePair<RC>, mut shared: SharedBuffer) {
    qp.post(Request::send(&shared));
    #[cfg(feature = "mistakes")]
    shared.fill(0); // E0596
}

pub fn receive_into_a_shared_buffer(qp: &QueuePair<RC>, shared: SharedBuffer) {
    #[cfg(feature = "mistakes")]
    qp.post_receive(0, &shared); // E0277
}

pub fn borrow_remotely_writable_memory(region: &Region) {
    region.load_u8(0);
    #[cfg(feature = "mistakes")]
    let bytes: &[u8] = region; // E0308
    #[cfg(feature = "mistakes")]
    let bytes = &region.slice(..)[..]; // E0608
}

pub fn read_on_an_unreliable_qp(ud: &QueuePair<UD>, uc: &QueuePair<UC>, region: &Region) {
    let read = || Request::read(region.slice(..), region.remote(0));
    #[cfg(feature = "mistakes")]
    ud.post(read()); // E0308
    #[cfg(feature = "mistakes")]
    uc.post(read()); // E0277
}

pub fn send_a_datagram_to_nobody(qp: &QueuePair<UD>, ah: &AddressHandle) {
    qp.post(Request::send(()).to(ah, 1, 1));
    #[cfg(feature = "mistakes")]
    qp.post(Request::send(())); // E0308
}

pub fn send_before_connecting(qp: &QueuePair<RC, state::Init>) {
    qp.post_receive(0, ());
    #[cfg(feature = "mistakes")]
    qp.post(Request::send(())); // E0599
}

pub fn destroy_a_qp_under_its_batch(qp: QueuePair<RC>) {
    let batch = qp.batch();
    #[cfg(feature = "mistakes")]
    qp.destroy(); // E0505
}

fn spawn(_: impl FnOnce() + Send) {}

pub fn share_every_object() {
    fn is_shared<T: Send + Sync>() {}
    is_shared::<(Context, ProtectionDomain, Port, AddressHandle, MemoryWindow)>();
    is_shared::<(Region, RegionSlice<'_>, SharedBuffer, SharedSlice<'_>, Buffer, Buffers)>();
    is_shared::<(QueuePair<RC>, CompletionQueue, SharedReceiveQueue, Completion, Refused)>();
    is_shared::<(raw::QueuePair, raw::CompletionQueue, raw::SharedReceiveQueue)>();
    is_shared::<(raw::MemoryRegion, raw::MemoryWindow)>();
}

pub fn move_futures_to_another_thread(cq: &CompletionQueue, request: PendingRequest) {
    let futures = (cq.next(), cq.ready(), request);
    spawn(move || drop(futures));
}

pub fn fill_a_buffer_from_two_threads(mut buffer: Buffer) {
    let first = || buffer.fill(1);
    #[cfg(feature = "mistakes")]
    spawn(|| buffer.fill(2)); // E0499
    spawn(first);
}

pub fn post_a_buffer_that_another_thread_reads(qp: &QueuePair<RC>, buffer: Buffer) {
    let reader = || drop(buffer.to_vec());
    #[cfg(feature = "mistakes")]
    qp.post_receive(0, buffer); // E0505
    spawn(reader);
}

pub fn reset_a_qp_that_another_thread_posts_to(qp: QueuePair<RC>) {
    let poster = || drop(qp.post(Request::send(())));
    #[cfg(feature = "mistakes")]
    qp.reset(); // E0505
    spawn(poster);
}

pub fn drop_a_region_that_another_thread_is_about_to_post(qp: &QueuePair<RC>, region: Region) {
    let request = Request::send(region.slice(..));
    #[cfg(feature = "mistakes")]
    drop(region); // E0505
    spawn(move || drop(qp.post(request)));
}

pub fn add_to_a_batch_from_two_threads(qp: &QueuePair<RC>) {
    let mut batch = qp.batch();
    let first = || drop(batch.post(Request::send(())));
    #[cfg(feature = "mistakes")]
    spawn(|| drop(batch.post(Request::send(())))); // E0499
    spawn(first);
}

pub fn touch_a_buffer_while_its_future_is_pending(qp: &QueuePair<RC>, mut buffer: Buffer) {
    let pending = qp.post_receive_async(0, buffer);
    #[cfg(feature = "mistakes")]
    buffer.fill(0); // E0382
}
