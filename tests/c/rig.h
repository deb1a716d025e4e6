// What the tests of the C library share: checks, and a queue pair that is its own peer.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check((condition), #condition, __FILE__, __LINE__)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

enum {
    DEPTH = 64,
    REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
    ANY_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE,
};

static inline void check(int holds, const char *condition, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: not so: %s (errno %d)\n", file, line, condition, errno);
        exit(1);
    }
}

struct rig {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
};

static inline void connect_to_itself(struct ibv_qp *qp) {
    struct ibv_port_attr port;
    CHECK(ibv_query_port(qp->context, 1, &port) == 0);
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = REMOTE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num,
        .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1,
        .timeout = 18,
        .retry_cnt = 7,
        .rnr_retry = 7,
        .ah_attr = {.dlid = port.lid, .port_num = 1},
    };
    if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        attr.ah_attr.is_global = 1;
        attr.ah_attr.grh.sgid_index = 1;
        attr.ah_attr.grh.hop_limit = 1;
        CHECK(ibv_query_gid(qp->context, 1, 1, &attr.ah_attr.grh.dgid) == 0);
    }
    int mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0);
    attr.qp_state = IBV_QPS_RTR;
    mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0);
    attr.qp_state = IBV_QPS_RTS;
    mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
           IBV_QP_MAX_QP_RD_ATOMIC;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0);
}

static inline struct ibv_qp_init_attr_ex qp_attributes(const struct rig *rig) {
    return (struct ibv_qp_init_attr_ex){
        .send_cq = rig->cq,
        .recv_cq = rig->cq,
        .cap = {DEPTH, DEPTH, 2, 2, 32},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = rig->pd,
    };
}

static inline struct rig open_rig(void) {
    struct rig rig;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    CHECK((rig.context = ibv_open_device(devices[0])) != NULL);
    ibv_free_device_list(devices);
    CHECK((rig.pd = ibv_alloc_pd(rig.context)) != NULL);
    CHECK((rig.channel = ibv_create_comp_channel(rig.context)) != NULL);
    CHECK((rig.cq = ibv_create_cq(rig.context, 2 * DEPTH, NULL, rig.channel, 0)) != NULL);
    struct ibv_qp_init_attr_ex init = qp_attributes(&rig);
    CHECK((rig.qp = ibv_create_qp_ex(rig.context, &init)) != NULL);
    connect_to_itself(rig.qp);
    return rig;
}

static inline struct ibv_mr *registered(const struct rig *rig, void *start, size_t length) {
    struct ibv_mr *mr = ibv_reg_mr(rig->pd, start, length, ANY_ACCESS);
    CHECK(mr != NULL);
    return mr;
}

static inline struct ibv_wc next_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &wc)) == 0) {
    }
    CHECK(count == 1);
    return wc;
}

// Has the device write `text`, with its terminator.
static inline int post_text(const struct rig *rig, uint64_t id, uint64_t to, uint32_t rkey,
                            const char *text) {
    struct ibv_sge sge = {(uintptr_t)text, strlen(text) + 1, 0};
    struct ibv_send_wr *bad, wr = {
        .wr_id = id,
        .sg_list = &sge,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
        .wr.rdma = {to, rkey},
    };
    return ibv_post_send(rig->qp, &wr, &bad);
}

static inline enum ibv_wc_status write_text(const struct rig *rig, uint64_t to, uint32_t rkey,
                                            const char *text) {
    CHECK(post_text(rig, 0, to, rkey, text) == 0);
    return next_completion(rig->cq).status;
}

struct test {
    const char *name;
    void (*run)(struct rig *);
};
#define TEST(function) {#function, function}

// Runs each test on a rig of its own, except those that the arguments name.
static inline int run_tests(const struct test *tests, size_t count, char **skipped) {
    for (const struct test *test = tests; test < tests + count; test++) {
        char **name = skipped;
        while (*name && strcmp(*name, test->name) != 0) {
            name++;
        }
        if (!*name) {
            printf("%s\n", test->name);
            fflush(stdout);
            struct rig rig = open_rig();
            test->run(&rig);
            CHECK(ibv_close_device(rig.context) == 0);
        }
    }
    printf("all passed\n");
    return 0;
}
