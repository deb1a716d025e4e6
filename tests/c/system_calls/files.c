/* Files, directories and descriptors. */
#include "check.h"

#include <dirent.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <sys/uio.h>

static char text[PATH_MAX];
static struct stat status;

static char *fresh(void) {
    return memset(text, 0, sizeof text);
}

static void check_contents(void) {
    int fd = CALL(creat, "file", 0666);
    CALL(write, fd, "hello, world", 12L);
    CALL(read, fd, text, 1L);
    CALL(write, fd, BAD, 1L);
    CALL(write, fd, text, 0L);
    CALL(close, fd);
    CALL(close, fd);
    CALL(open, "file", O_CREAT | O_EXCL, 0666);
    CALL(open, "missing", O_RDONLY);
    CALL(open, "", O_RDONLY);
    CALL(open, BAD, O_RDONLY);
    CALL(open, "file/", O_RDONLY);
    CALL(open, "file", O_DIRECTORY);
    CALL(open, ".", O_WRONLY);
    CALL(open, memset(fresh(), 'x', 300), O_RDONLY);

    fd = CALL(openat, AT_FDCWD, "file", O_RDWR);
    CALL(read, fd, BAD, 5L);
    CALL(read, fd, fresh(), 5L);
    TEXT(text);
    CALL(ioctl, fd, FIONREAD, &(int){0});
    CALL(ioctl, fd, TCGETS, text);
    CALL(ioctl, fd, TIOCGWINSZ, text);
    CALL(lseek, fd, 0L, SEEK_CUR);
    CALL(lseek, fd, -2L, SEEK_END);
    CALL(lseek, fd, -99L, SEEK_CUR);
    CALL(lseek, fd, 0L, 99);
    CALL(pread64, fd, text, 1L, -1L);
    CALL(pread64, fd, text, 1L, 99L);
    struct iovec out[] = {{"AB", 2}, {NULL, 0}, {"CDE", 3}}, in[] = {{text, 3}, {text + 3, 99}};
    CALL(writev, fd, out, 3L);
    CALL(pwritev, fd, out, 1L, 0L, 0L);
    CALL(pwritev2, fd, out + 2, 1L, -1L, 0L, 0);
    CALL(preadv, fd, in, 2L, 0L, 0L);
    TEXT(text);
    CALL(lseek, fd, 14L, SEEK_SET);
    fresh();
    CALL(readv, fd, in, 2L);
    TEXT(text);
    CALL(preadv2, fd, in, 2L, 1L, 0L, 0);
    CALL(readv, fd, in, 9999L);
    CALL(readv, fd, BAD, 1L);

    CALL(ftruncate, fd, 4L);
    CALL(ftruncate, fd, -1L);
    CALL(fcntl, fd, F_SETFL, O_APPEND);
    CALL(write, fd, "!", 1L);
    CALL(pread64, fd, fresh(), 99L, 0L);
    TEXT(text);
    CALL(fallocate, fd, 0, 0L, 100L);
    CALL(fallocate, fd, 0, 0L, 0L);
    CALL(fsync, fd);
    CALL(fdatasync, fd);
    CALL(fstat, fd, &status);
    SHOW(status.st_size);
    SHOW(status.st_mode);
    HOLDS(status.st_uid == getuid());
    CALL(truncate, "file", 0L);
    CALL(truncate, ".", 0L);

    /* More than goes to the host at once. */
    static uint32_t large[300000], copy[300000];
    for (uint32_t index = 0; index < 300000; index++)
        large[index] = index;
    CALL(write, fd, large, sizeof large);
    CALL(pread64, fd, copy, sizeof copy, 0L);
    HOLDS(memcmp(large, copy, sizeof large) == 0);
    char *edge = mmap(NULL, 2 * PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(edge + PAGE, PAGE);
    CALL(pread64, fd, edge, 2 * PAGE, 0L);
    CALL(close, fd);
}

static void check_descriptors(void) {
    int fd = CALL(open, "file", O_RDONLY | O_CLOEXEC), copy = CALL(dup, fd);
    CALL(fcntl, fd, F_GETFD);
    CALL(fcntl, copy, F_GETFD);
    CALL(lseek, fd, 7L, SEEK_SET);
    CALL(ioctl, fd, FIONBIO, &(int){1});
    CALL(lseek, copy, 0L, SEEK_CUR);
    CALL(fcntl, copy, F_GETFL);
    CALL(write, copy, "x", 1L);
    CALL(ftruncate, copy, 0L);
    CALL(fcntl, copy, F_SETFD, FD_CLOEXEC);
    CALL(fcntl, copy, F_GETFD);
    CALL(ioctl, copy, FIONCLEX);
    CALL(fcntl, copy, F_GETFD);
    CALL(fcntl, fd, F_DUPFD, 20);
    CALL(fcntl, fd, F_DUPFD_CLOEXEC, 20);
    CALL(fcntl, fd, F_DUPFD, -1);
    CALL(fcntl, fd, 9999);
    CALL(dup2, fd, fd);
    CALL(dup2, CLOSED, 20);
    CALL(dup3, fd, fd, 0);
    CALL(dup3, fd, 20, O_CLOEXEC);
    CALL(fcntl, 20, F_GETFD);

    int other = CALL(open, "file", O_RDONLY);
    CALL(flock, fd, LOCK_EX);
    CALL(flock, other, LOCK_SH | LOCK_NB);
    start_alarms(0);
    CALL(flock, other, LOCK_SH);
    stop_alarms();
    CALL(flock, copy, LOCK_UN);
    CALL(flock, other, LOCK_SH);
    CALL(flock, other, 0);
    CALL(close_range, 9, 3, 0);
    CALL(close_range, 3, 20, 0);
    CALL(close, 20);
    CALL(close, 21);

    const char *devices[] = {"/dev/null", "/dev/zero", "/dev/full", "/dev/urandom"};
    for (int index = 0; index < 4; index++) {
        fd = CALL(open, devices[index], index == 3 ? O_RDONLY : O_RDWR);
        CALL(read, fd, text, 9L);
        CALL(write, fd, text, 9L);
        close(fd);
    }
}

static void check_names(void) {
    CALL(mkdir, "directory", 0777);
    CALL(mkdir, "directory", 0777);
    CALL(mkdir, "missing/directory", 0777);
    int directory = CALL(open, "directory", O_DIRECTORY), file = CALL(open, "file", O_RDONLY);
    CALL(umask, 077);
    CALL(mkdirat, directory, "inner", 0777);
    CALL(umask, 022);
    CALL(newfstatat, directory, "inner", &status, 0);
    SHOW(status.st_mode);
    CALL(newfstatat, file, "inner", &status, 0);
    CALL(newfstatat, CLOSED, "inner", &status, 0);
    CALL(newfstatat, directory, "", &status, 0);
    CALL(newfstatat, directory, "", &status, AT_EMPTY_PATH);
    CALL(newfstatat, directory, "inner", &status, 1);
    CALL(read, directory, text, 1L);

    CALL(symlink, "file", "link");
    CALL(symlinkat, "../link", directory, "up");
    CALL(symlink, "loop", "loop");
    CALL(symlink, "file", "link");
    CALL(open, "loop", O_RDONLY);
    CALL(open, "link", O_NOFOLLOW);
    CALL(readlink, "link", fresh(), 2);
    TEXT(text);
    CALL(readlinkat, directory, "up", fresh(), 99);
    TEXT(text);
    CALL(readlink, "file", text, 99);
    CALL(readlink, "link", text, 0);
    CALL(link, "file", "second");
    CALL(linkat, directory, "up", directory, "third", AT_SYMLINK_FOLLOW);
    CALL(link, "file", "second");
    CALL(stat, "directory/inner/../up", &status);
    SHOW(status.st_nlink);
    CALL(lstat, "directory/up", &status);
    SHOW(status.st_mode);
    CALL(stat, "file", BAD);
    CALL(stat, "file/inner", &status);

    CALL(chmod, "file", 0700);
    CALL(access, "file", X_OK);
    CALL(fchmod, file, 0600);
    CALL(faccessat, AT_FDCWD, "file", X_OK);
    CALL(fchmodat, directory, "third", 0640);
    CALL(faccessat2, directory, "../loop", F_OK, AT_SYMLINK_NOFOLLOW);
    CALL(access, "missing", F_OK);
    CALL(access, "file", 8);
    CALL(utimensat, AT_FDCWD, "link", (struct timespec[]){{1000, 0}, {2000, 0}}, 0);
    CALL(utimensat, file, NULL, (struct timespec[]){{3000, 0}, {0, UTIME_OMIT}}, 0);
    CALL(utimensat, file, NULL, (struct timespec[]){{0, -1}, {0, 0}}, 0);
    CALL(stat, "second", &status);
    SHOW(status.st_mode);
    SHOW(status.st_atime);
    SHOW(status.st_mtime);
    struct statfs by_name, by_descriptor;
    CALL(statfs, ".", &by_name);
    CALL(fstatfs, file, &by_descriptor);
    HOLDS(by_name.f_type == by_descriptor.f_type && by_name.f_blocks == by_descriptor.f_blocks);
    SHOW(by_name.f_bsize);
    CALL(statfs, "missing", &by_name);

    CALL(rename, "directory", "renamed");
    CALL(renameat, AT_FDCWD, "second", directory, "fourth");
    CALL(renameat2, directory, "third", AT_FDCWD, "link", RENAME_NOREPLACE);
    CALL(rename, "renamed", "renamed/inner/itself");
    CALL(rename, "file", "renamed");
    CALL(rename, "missing", "other");
    long length = TRY(getcwd, text, sizeof text);
    CALL(getcwd, text, 2L);
    CALL(fchdir, directory);
    CALL(chdir, "inner");
    HOLDS(TRY(getcwd, text, sizeof text) > length);
    TEXT(text + length);
    CALL(chdir, "../third");
    CALL(chdir, "../..");

    CALL(getdents64, directory, text, 1);
    CALL(getdents64, directory, text, sizeof text);
    CALL(getdents64, directory, text, sizeof text);
    CALL(lseek, directory, 0L, SEEK_SET);
    CALL(getdents64, directory, text, sizeof text);
    CALL(getdents64, file, text, sizeof text);
    struct dirent **entries;
    for (int count = scandir("renamed", &entries, NULL, alphasort); count-- > 0;)
        printf("%s has type %d\n", entries[count]->d_name, entries[count]->d_type);

    CALL(rmdir, "renamed");
    CALL(rmdir, "file");
    CALL(unlink, "renamed");
    CALL(unlinkat, directory, "inner", AT_REMOVEDIR);
    CALL(unlinkat, directory, "up", 0);
    CALL(unlink, "file");
    CALL(unlink, "file");
    CALL(read, file, text, 4L);
    CALL(close_range, 3, ~0U, 0);
}

void check_files(void) {
    check_contents();
    check_descriptors();
    check_names();
}
