// What libibverbs and librdmacm promise, and no stock program checks. It also runs on the
// distribution's own libraries, which shows that it expects the right things.
#include "rig.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <unistd.h>

static _Alignas(4096) char memory[8192];

static int is_readable(int fd) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 1;
}

static void wait_in_epoll(int fd) {
    int set = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event) == 0);
    CHECK(epoll_wait(set, &event, 1, -1) == 1);
    CHECK(is_readable(fd));
    close(set);
}

static void identifiers_keep_all_their_bits(struct rig *rig) {
    const uint64_t ids[] = {UINT64_MAX, 1ULL << 63, 0x0123456789abcdef, 0};
    for (size_t index = 0; index < COUNT(ids); index++) {
        struct ibv_recv_wr *bad_receive, receive = {.wr_id = ids[index]};
        struct ibv_send_wr *bad_send, send = {
            .wr_id = ~ids[index],
            .opcode = IBV_WR_SEND_WITH_IMM,
            .send_flags = IBV_SEND_SIGNALED,
            .imm_data = htonl(7),
        };
        CHECK(ibv_post_recv(rig->qp, &receive, &bad_receive) == 0);
        CHECK(ibv_post_send(rig->qp, &send, &bad_send) == 0);
        for (int count = 0; count < 2; count++) {
            struct ibv_wc wc = next_completion(rig->cq);
            CHECK(wc.status == IBV_WC_SUCCESS && wc.qp_num == rig->qp->qp_num);
            CHECK(wc.wr_id == (wc.opcode == IBV_WC_RECV ? ids[index] : ~ids[index]));
            CHECK(wc.opcode != IBV_WC_RECV || ntohl(wc.imm_data) == 7);
        }
    }
}

static void an_arming_gives_one_event_on_a_descriptor(struct rig *rig) {
    struct ibv_mr *mr = registered(rig, memory, 64);
    struct ibv_cq *cq;
    void *cq_context;
    CHECK(fcntl(rig->channel->fd, F_SETFL, O_NONBLOCK) == 0);
    for (int polls_first = 0; polls_first < 2; polls_first++) {
        CHECK(ibv_req_notify_cq(rig->cq, 0) == 0);
        CHECK(ibv_get_cq_event(rig->channel, &cq, &cq_context) == -1 && errno == EAGAIN);
        CHECK(post_text(rig, 0, (uintptr_t)memory, mr->rkey, "one") == 0);
        if (polls_first) {
            next_completion(rig->cq);
        }
        wait_in_epoll(rig->channel->fd);
        CHECK(ibv_get_cq_event(rig->channel, &cq, &cq_context) == 0 && cq == rig->cq);
        ibv_ack_cq_events(cq, 1);
        if (!polls_first) {
            next_completion(rig->cq);
        }
        CHECK(write_text(rig, (uintptr_t)memory, mr->rkey, "two") == IBV_WC_SUCCESS);
        CHECK(!is_readable(rig->channel->fd));
    }
}

static void an_asynchronous_event_names_its_queue(struct rig *rig) {
    struct ibv_srq *srq = ibv_create_srq(rig->pd, &(struct ibv_srq_init_attr){.attr = {8, 1, 0}});
    struct ibv_qp_init_attr_ex init = qp_attributes(rig);
    init.srq = srq;
    struct ibv_qp *qp = ibv_create_qp_ex(rig->context, &init);
    CHECK(srq && qp);
    connect_to_itself(qp);
    struct ibv_recv_wr *bad_receive, receive = {0};
    struct ibv_send_wr *bad_send, send = {.opcode = IBV_WR_SEND};
    CHECK(ibv_post_srq_recv(srq, &receive, &bad_receive) == 0);
    CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT) == 0);
    CHECK(!is_readable(rig->context->async_fd));
    CHECK(ibv_post_send(qp, &send, &bad_send) == 0);

    struct ibv_async_event event;
    wait_in_epoll(rig->context->async_fd);
    CHECK(ibv_get_async_event(rig->context, &event) == 0);
    CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == srq);
    ibv_ack_async_event(&event);
    CHECK(ibv_destroy_srq(srq) == EBUSY);
    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_srq(srq) == 0);
}

static void a_connection_event_comes_on_a_descriptor(struct rig *rig) {
    struct ibv_port_attr port;
    CHECK(ibv_query_port(rig->context, 1, &port) == 0);
    const char *own = port.link_layer == IBV_LINK_LAYER_ETHERNET ? "192.0.2.1" : "127.0.0.1";
    struct sockaddr_in address = {AF_INET, htons(7471), {inet_addr(own)}, {0}};
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *id;
    struct rdma_cm_event *event;
    CHECK(channel && rdma_create_id(channel, &id, rig, RDMA_PS_TCP) == 0);
    CHECK(fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
    CHECK(rdma_get_cm_event(channel, &event) == -1 && errno == EAGAIN);
    CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 10000) == 0);
    wait_in_epoll(channel->fd);
    CHECK(rdma_get_cm_event(channel, &event) == 0 && !is_readable(channel->fd));
    CHECK(event->event == RDMA_CM_EVENT_ADDR_RESOLVED && event->id == id && id->context == rig);
    CHECK(id->verbs != NULL && rdma_get_dst_port(id) == htons(7471));
    CHECK(rdma_ack_cm_event(event) == 0 && rdma_destroy_id(id) == 0);
    rdma_destroy_event_channel(channel);
}

static void failures_have_their_numbers(struct rig *rig) {
    struct ibv_port_attr port;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    CHECK(ibv_dealloc_pd(rig->pd) == EBUSY);
    CHECK(ibv_destroy_cq(rig->cq) == EBUSY);
    CHECK(ibv_destroy_comp_channel(rig->channel) == EBUSY);
    CHECK(ibv_query_port(rig->context, 9, &port) == EINVAL);
    CHECK(ibv_modify_qp(rig->qp, &attr, IBV_QP_STATE) == EINVAL);
    CHECK(!ibv_create_cq(rig->context, 1 << 30, NULL, NULL, 0) && errno == EINVAL);
    CHECK(!ibv_reg_mr(rig->pd, memory, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
    CHECK(!ibv_reg_mr(rig->pd, (void *)4096, 8, 0) && errno == EFAULT);
    CHECK(!ibv_alloc_dm(rig->context, &(struct ibv_alloc_dm_attr){.length = 8}));
    CHECK(errno == EOPNOTSUPP);
    CHECK(!ibv_reg_dmabuf_mr(rig->pd, 0, 8, 0, 0, 0) && errno == EOPNOTSUPP);

    // A device may round its queues up.
    struct ibv_recv_wr *bad = NULL, list[4 * DEPTH] = {0};
    for (size_t index = 1; index < COUNT(list); index++) {
        list[index - 1].next = &list[index];
    }
    CHECK(ibv_post_recv(rig->qp, list, &bad) == ENOMEM && bad >= &list[DEPTH]);
}

static void a_region_can_have_another_address(struct rig *rig) {
    const uint64_t iova = 0x70000010;
    struct ibv_mr *mr = ibv_reg_mr_iova(rig->pd, memory + 16, 5000, iova, ANY_ACCESS);
    CHECK(mr && write_text(rig, iova + 4500, mr->rkey, "far") == IBV_WC_SUCCESS);
    CHECK(strcmp(memory + 4516, "far") == 0);
    CHECK(write_text(rig, (uintptr_t)memory + 16, mr->rkey, "x") == IBV_WC_REM_ACCESS_ERR);
}

static void a_type_1_window_moves_with_each_bind(struct rig *rig) {
    struct ibv_mr *mr = ibv_reg_mr(rig->pd, memory, 64, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mw *window = ibv_alloc_mw(rig->pd, IBV_MW_TYPE_1);
    CHECK(mr && window);
    uint32_t rkeys[2];
    for (int index = 0; index < 2; index++) {
        char *start = memory + 8 * index;
        struct ibv_mw_bind bind = {9, IBV_SEND_SIGNALED, {mr, (uintptr_t)start, 8, REMOTE}};
        CHECK(ibv_bind_mw(rig->qp, window, &bind) == 0);
        struct ibv_wc wc = next_completion(rig->cq);
        CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_BIND_MW && wc.wr_id == 9);
        rkeys[index] = window->rkey;
        CHECK(write_text(rig, (uintptr_t)start, rkeys[index], "window") == IBV_WC_SUCCESS);
        CHECK(strcmp(start, "window") == 0);
    }
    CHECK(write_text(rig, (uintptr_t)memory, rkeys[0], "old") == IBV_WC_REM_ACCESS_ERR);
}

static void a_changed_region_keeps_its_keys(struct rig *rig) {
    struct ibv_mr *mr = ibv_reg_mr(rig->pd, memory, 64, IBV_ACCESS_LOCAL_WRITE);
    uint32_t rkey = mr->rkey;
    int changes = IBV_REREG_MR_CHANGE_ACCESS | IBV_REREG_MR_CHANGE_TRANSLATION;
    CHECK(ibv_rereg_mr(mr, changes, NULL, memory + 4096, 64, ANY_ACCESS) == 0 && mr->rkey == rkey);
    CHECK(write_text(rig, (uintptr_t)memory + 4096, rkey, "moved") == IBV_WC_SUCCESS);
    CHECK(strcmp(memory + 4096, "moved") == 0);
    CHECK(ibv_dereg_mr(mr) == 0);
    CHECK(write_text(rig, (uintptr_t)memory + 4096, rkey, "gone") == IBV_WC_REM_ACCESS_ERR);
}

static void extended_queues_post_and_poll(struct rig *rig) {
    struct ibv_mr *mr = registered(rig, memory, 64);
    struct ibv_cq_ex *cq = ibv_create_cq_ex(rig->context, &(struct ibv_cq_init_attr_ex){.cqe = 8});
    CHECK(cq != NULL);
    struct ibv_qp_init_attr_ex init = qp_attributes(rig);
    init.send_cq = ibv_cq_ex_to_cq(cq);
    init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    init.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
    struct ibv_qp *plain = ibv_create_qp_ex(rig->context, &init);
    CHECK(plain != NULL);
    connect_to_itself(plain);

    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(plain);
    strcpy(memory + 32, "listed");
    ibv_wr_start(qp);
    qp->wr_id = UINT64_MAX;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, mr->rkey, (uintptr_t)memory);
    ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)memory + 32, 7);
    CHECK(ibv_wr_complete(qp) == 0);
    int outcome;
    while ((outcome = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0})) == ENOENT) {
    }
    CHECK(outcome == 0 && cq->status == IBV_WC_SUCCESS && cq->wr_id == UINT64_MAX);
    CHECK(ibv_wc_read_opcode(cq) == IBV_WC_RDMA_WRITE && ibv_next_poll(cq) == ENOENT);
    ibv_end_poll(cq);
    CHECK(strcmp(memory, "listed") == 0);
}

enum { THREADS = 4, POSTS = 500 };
static atomic_int started, completions[THREADS * POSTS];

static void *post_and_poll(void *argument) {
    struct rig *rig = argument;
    int number = started++;
    char *place = memory + 16 * number;
    for (int index = 0; index < POSTS; index++) {
        if (index % 100 == 0) {
            struct ibv_pd *pd = ibv_alloc_pd(rig->context);
            CHECK(pd && ibv_dealloc_pd(pd) == 0);
        }
        uint32_t rkey = *(uint32_t *)rig->cq->cq_context;
        CHECK(post_text(rig, number * POSTS + index, (uintptr_t)place, rkey, "shared") == 0);
        struct ibv_wc wc = next_completion(rig->cq);
        CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id < COUNT(completions));
        completions[wc.wr_id]++;
    }
    return NULL;
}

static void threads_share_the_queues(struct rig *rig) {
    rig->cq->cq_context = &registered(rig, memory, 64)->rkey;
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++) {
        CHECK(pthread_create(&threads[index], NULL, post_and_poll, rig) == 0);
    }
    for (int index = 0; index < THREADS; index++) {
        CHECK(pthread_join(threads[index], NULL) == 0);
    }
    for (size_t id = 0; id < COUNT(completions); id++) {
        CHECK(completions[id] == 1);
    }
}

int main(int count, char **arguments) {
    const struct test tests[] = {
        TEST(identifiers_keep_all_their_bits),
        TEST(an_arming_gives_one_event_on_a_descriptor),
        TEST(an_asynchronous_event_names_its_queue),
        TEST(a_connection_event_comes_on_a_descriptor),
        TEST(failures_have_their_numbers),
        TEST(a_region_can_have_another_address),
        TEST(a_type_1_window_moves_with_each_bind),
        TEST(a_changed_region_keeps_its_keys),
        TEST(extended_queues_post_and_poll),
        TEST(threads_share_the_queues),
    };
    return run_tests(tests, COUNT(tests), arguments + (count > 0));
}
