/* redirect-output PIPE PROGRAM [ARGUMENT...]
 *
 * Becomes the program, with its output in a named pipe that a pod's helper reads. It is linked
 * statically, so it runs in an image with no shell. Unlike a shell, it changes no variable.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int main(int count, char **words) {
    if (count < 3) return 2;
    mkfifo(words[1], 0666); /* the helper may have made it first */
    int output = open(words[1], O_WRONLY | O_CLOEXEC);
    if (output >= 0 && dup2(output, 1) >= 0 && dup2(output, 2) >= 0) execvp(words[2], words + 2);
    fprintf(stderr, "cannot start %s: %m\n", words[2]);
    return errno == ENOENT ? 127 : 126;
}
